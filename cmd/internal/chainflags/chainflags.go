// Package chainflags lays --lr, --mode and --schedule over a configuration, by one rule for every command.
package chainflags

import (
	"cmp"
	"errors"

	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/schedule"
)

// Flags are zero where they were not given.
type Flags struct {
	// HasRate says that --lr is a number.
	HasRate  bool
	Mode     recipe.Mode
	Schedule schedule.Kind
}

// Apply puts the flags over the file's options. A rate selects guard, unless the mode follows a rate already.
func (f Flags) Apply(o *recipe.Options) error {
	if f.HasRate && f.Mode == recipe.Auto {
		return errors.New("the mode auto chooses the step size itself; leave out --lr, or use --mode guard")
	}
	if o.Mode = cmp.Or(f.Mode, o.Mode); f.HasRate && cmp.Or(o.Mode, recipe.Auto) == recipe.Auto {
		o.Mode = recipe.Guard
	}
	if o.Mode == recipe.Monitor && cmp.Or(f.Schedule, schedule.Constant) != schedule.Constant {
		return errors.New("the mode monitor changes no step size; leave out --schedule")
	}
	o.Settings.StepSize.Schedule = cmp.Or(f.Schedule, o.Settings.StepSize.Schedule)
	return nil
}
