package run

import (
	"cmp"
	"fmt"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/schedule"
	"github.com/estune/estune/plugins/tensorboard"
)

// chainConfig reads the configuration file, if there is one, and puts the flags over it. It starts no plugin.
func chainConfig(s *Settings) (*config.File, error) {
	file, err := config.Load(s.Config)
	if err != nil {
		return nil, err
	}
	switch automatic := s.Rate == AutoRate; {
	case automatic && cmp.Or(file.Mode, recipe.Auto) != recipe.Auto:
		return nil, fmt.Errorf("%s sets the mode %s, which follows a rate of your own; give one with --lr", s.Config, file.Mode)
	case file.Mode == recipe.Monitor && cmp.Or(s.Schedule, schedule.Constant) != schedule.Constant:
		return nil, fmt.Errorf("%s sets the mode %s, which leaves the rate alone, so --schedule cannot apply", s.Config, file.Mode)
	case !automatic && s.Unguarded && cmp.Or(s.Schedule, file.Settings.StepSize.Schedule, schedule.Constant) == schedule.Constant:
		if file.Mode != recipe.Guard {
			file.Mode = recipe.Monitor
		}
	case !automatic && file.Mode != recipe.Monitor:
		file.Mode = recipe.Guard
	}
	file.Settings.StepSize.Schedule = cmp.Or(s.Schedule, file.Settings.StepSize.Schedule)
	return file, nil
}

// addTensorBoard leaves a folder that the file names as it is.
func addTensorBoard(file *config.File, folder string) {
	file.Settings.TensorBoard.Dir = cmp.Or(file.Settings.TensorBoard.Dir, folder)
	if file.Builtins != nil {
		file.Builtins = append(file.Builtins, tensorboard.Name)
	}
}
