package main

import "github.com/estune/estune/adapters/pipe/command"

func init() { commands = append(commands, command.New) }
