package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/pkg/conformance"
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
	cmd.AddCommand(newCheckCommand(&configPath))
	return cmd
}

func newCheckCommand(configPath *string) *cobra.Command {
	return &cobra.Command{
		Use:   "check [PLUGIN...]",
		Short: "Run the conformance kit on plugins; by default, on the configuration's external ones",
		RunE: func(cmd *cobra.Command, names []string) error {
			file, err := config.Load(*configPath)
			if err != nil {
				return err
			}
			if len(names) == 0 {
				names = file.Externals()
			}
			if len(names) == 0 {
				return errors.New("name a plugin, or give a --config with external ones")
			}
			var failed []string
			for _, name := range names {
				subject, err := file.Subject(name)
				if err != nil {
					return err
				}
				for _, result := range conformance.Check(subject) {
					verdict := "ok"
					if result.Err != nil {
						verdict, failed = "FAILED: "+result.Err.Error(), append(failed, name)
					}
					fmt.Fprintf(cmd.OutOrStdout(), "%s: %s: %s\n", name, result.Check, verdict)
				}
			}
			if failed != nil {
				return fmt.Errorf("%s failed a check", strings.Join(failed, " and "))
			}
			return nil
		},
	}
}
