package main

import "github.com/estune/estune/cmd/internal/pipecmd"

func init() { commands = append(commands, pipecmd.New) }
