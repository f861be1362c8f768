package main

import (
	"encoding/json"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/estune/estune/adapters/config"
)

func init() { commands = append(commands, newPluginsCommand) }

func newPluginsCommand() *cobra.Command {
	var (
		configPath string
		asJSON     bool
	)
	cmd := &cobra.Command{
		Use:   "plugins",
		Short: "List the plugins with their signals and settings",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			file, err := config.Load(configPath)
			if err != nil {
				return err
			}
			list, err := file.Describe()
			if err != nil {
				return err
			}
			out := cmd.OutOrStdout()
			if asJSON {
				return json.NewEncoder(out).Encode(list)
			}
			for i, description := range list {
				if i > 0 {
					fmt.Fprintln(out)
				}
				if err := description.Print(out); err != nil {
					return err
				}
			}
			return nil
		},
	}
	cmd.PersistentFlags().StringVar(&configPath, "config", "", "a configuration `file`, whose external plugins are started and included")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print a JSON list")
	return cmd
}
