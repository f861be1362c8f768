package recipe

import (
	"encoding/json"

	"github.com/rs/zerolog"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/plugins/autostep"
	"github.com/estune/estune/plugins/batchgrowth"
	"github.com/estune/estune/plugins/esfit"
	"github.com/estune/estune/plugins/guard"
	"github.com/estune/estune/plugins/logging"
	"github.com/estune/estune/plugins/progress"
	"github.com/estune/estune/plugins/recovery"
	"github.com/estune/estune/plugins/regime"
	"github.com/estune/estune/plugins/smoothness"
	"github.com/estune/estune/plugins/spike"
	"github.com/estune/estune/plugins/stepcap"
	"github.com/estune/estune/plugins/stepsize"
	"github.com/estune/estune/plugins/tensorboard"
)

// Settings holds the settings of each built-in plugin that has any, under its name. Zero values are defaults.
type Settings struct {
	Spike       spike.Settings       `json:"spike,omitzero"`
	Smoothness  smoothness.Settings  `json:"smoothness,omitzero"`
	ESFit       esfit.Settings       `json:"esfit,omitzero"`
	AutoStep    autostep.Settings    `json:"autostep,omitzero"`
	StepSize    stepsize.Settings    `json:"stepsize,omitzero"`
	BatchGrowth batchgrowth.Settings `json:"batchgrowth,omitzero"`
	TensorBoard tensorboard.Settings `json:"tensorboard,omitzero"`
}

type builtin struct {
	name      string
	isDefault func(*Options) bool
	build     func(*Options) (chain.Plugin, error)
}

func always(*Options) bool          { return true }
func unlessMonitor(o *Options) bool { return o.Mode != Monitor }

func only(mode Mode) func(*Options) bool { return func(o *Options) bool { return o.Mode == mode } }

var catalogue = []builtin{
	{spike.Name, unlessMonitor, func(o *Options) (chain.Plugin, error) { return spike.New(o.Settings.Spike) }},
	{progress.Name, always, func(*Options) (chain.Plugin, error) { return progress.New(), nil }},
	{smoothness.Name, always, func(o *Options) (chain.Plugin, error) { return smoothness.New(o.Settings.Smoothness) }},
	{esfit.Name, always, func(o *Options) (chain.Plugin, error) { return esfit.New(o.Settings.ESFit) }},
	{regime.Name, always, func(*Options) (chain.Plugin, error) { return regime.New(), nil }},
	{autostep.Name, unlessMonitor, func(o *Options) (chain.Plugin, error) { return autostep.New(o.Settings.AutoStep) }},
	{batchgrowth.Name, only(Auto), func(o *Options) (chain.Plugin, error) { return batchgrowth.New(o.Settings.BatchGrowth) }},
	{stepsize.Name, unlessMonitor, func(o *Options) (chain.Plugin, error) { return stepsize.New(o.Settings.StepSize, o.Mode != Auto) }},
	{guard.Name, only(Guard), func(*Options) (chain.Plugin, error) { return guard.New(), nil }},
	{stepcap.Name, always, func(o *Options) (chain.Plugin, error) { return stepcap.New(o.Mode != Monitor), nil }},
	{recovery.Name, always, func(o *Options) (chain.Plugin, error) { return recovery.New(o.Mode != Monitor), nil }},
	{logging.Name, func(o *Options) bool { return o.Logger != nil }, newLogging},
	{
		tensorboard.Name, func(o *Options) bool { return o.Settings.TensorBoard != tensorboard.Settings{} },
		func(o *Options) (chain.Plugin, error) { return tensorboard.New(o.Settings.TensorBoard) },
	},
}

func newLogging(o *Options) (chain.Plugin, error) {
	if o.Logger == nil {
		return logging.New(zerolog.Nop(), nil), nil
	}
	record, err := json.Marshal(o.Record())
	return logging.New(*o.Logger, record), err
}

// Names lists the built-in plugins.
func Names() []string {
	names := make([]string, len(catalogue))
	for i, b := range catalogue {
		names[i] = b.name
	}
	return names
}
