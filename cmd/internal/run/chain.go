package run

import (
	"cmp"
	"fmt"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/cmd/internal/chainflags"
	"github.com/estune/estune/pkg/schedule"
	"github.com/estune/estune/plugins/tensorboard"
)

// chainConfig reads the configuration file, if there is one, and puts the flags over it. It starts no plugin.
func chainConfig(s *Settings) (*config.File, error) {
	file, err := config.Load(s.Config)
	if err != nil {
		return nil, err
	}
	flags := chainflags.Flags{HasRate: s.Rate != AutoRate, Schedule: s.Schedule}
	isConstant := cmp.Or(s.Schedule, file.Settings.StepSize.Schedule, schedule.Constant) == schedule.Constant
	switch {
	case !flags.HasRate && cmp.Or(file.Mode, recipe.Auto) != recipe.Auto:
		return nil, fmt.Errorf("%s sets the mode %s, which follows a rate of your own; give one with --lr", s.Config, file.Mode)
	case flags.HasRate && s.Unguarded && isConstant && file.Mode != recipe.Guard:
		flags.Mode = recipe.Monitor
	}
	return file, flags.Apply(&file.Options)
}

// addTensorBoard leaves a folder that the file names as it is.
func addTensorBoard(file *config.File, folder string) {
	file.Settings.TensorBoard.Dir = cmp.Or(file.Settings.TensorBoard.Dir, folder)
	if file.Builtins != nil {
		file.Builtins = append(file.Builtins, tensorboard.Name)
	}
}
