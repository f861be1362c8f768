package run

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"

	"github.com/estune/estune/pkg/sampler"
	"github.com/estune/estune/pkg/schedule"
)

// AutoRate is the Settings.Rate with which estune finds the step size.
const AutoRate = "auto"

// Limits on the settings, far above real use.
const (
	maxBatch = 1 << 20
	maxSteps = math.MaxInt32
)

// Settings decide the course of a run. A zero field takes its default, or under Resume its saved value. Each is named
// in JSON as its flag is.
type Settings struct {
	Model     string `json:"model,omitzero"`
	Width     int    `json:"width,omitzero"`
	Data      string `json:"data,omitzero"`
	Optimizer string `json:"optimizer,omitzero"`
	// Rate is AutoRate, or a number that is followed under Schedule while that is safe.
	Rate        string        `json:"lr,omitzero"`
	Schedule    schedule.Kind `json:"schedule,omitzero"`
	WeightDecay *float64      `json:"weight-decay,omitzero"`
	Sampler     sampler.Kind  `json:"sampler,omitzero"`
	Batch       int           `json:"batch,omitzero"`
	FixedBatch  bool          `json:"fixed-batch,omitzero"`
	// Unguarded follows a constant Rate exactly, safe or not. It has no flag.
	Unguarded bool `json:"unguarded,omitzero"`
	// Steps counts batches of the starting size. Only one of Steps and Epochs may be given.
	Steps  int     `json:"steps,omitzero"`
	Epochs float64 `json:"epochs,omitzero"`
	Seed   *int64  `json:"seed,omitzero"`
	// Config is the path of a configuration file for the chain.
	Config string `json:"config,omitzero"`
}

func oneOf[T ~string](flag string, value T, known []T) error {
	if value == "" || slices.Contains(known, value) {
		return nil
	}
	return fmt.Errorf("--%s is %q; it must be one of %v", flag, string(value), known)
}

func within[T int | float64](flag string, value, most T) error {
	if value >= 0 && value <= most {
		return nil
	}
	return fmt.Errorf("--%s is %v; it cannot be negative or above %v", flag, value, most)
}

// Validate checks what can be checked without the data.
func (s *Settings) Validate() error {
	_, rateErr := s.ownRate()
	var lengthErr error
	if s.Steps != 0 && s.Epochs != 0 {
		lengthErr = errors.New("give either --steps or --epochs, not both")
	}
	return cmp.Or(
		oneOf("model", s.Model, Models()),
		oneOf("optimizer", s.Optimizer, Optimizers()),
		oneOf("schedule", s.Schedule, schedule.Kinds()),
		oneOf("sampler", s.Sampler, sampler.Kinds()),
		within("width", s.Width, math.MaxInt32),
		within("batch", s.Batch, maxBatch),
		within("steps", s.Steps, maxSteps),
		within("epochs", s.Epochs, maxSteps),
		within("weight-decay", *cmp.Or(s.WeightDecay, new(float64)), 1),
		rateErr, lengthErr,
	)
}

// ownRate is the user's learning rate, or 0 for the automatic one.
func (s *Settings) ownRate() (float64, error) {
	if s.Rate == "" || s.Rate == AutoRate {
		return 0, nil
	}
	rate, err := strconv.ParseFloat(s.Rate, 64)
	if err != nil || !(float32(rate) > 0 && rate <= math.MaxFloat32) {
		return 0, fmt.Errorf("--lr is %q; it must be %s or a number above 0, such as 0.1 or 3e-4", s.Rate, AutoRate)
	}
	return rate, nil
}

// flags lists the settings that are set, by their flags.
func (s Settings) flags() map[string]any {
	if rate, _ := s.ownRate(); rate > 0 {
		s.Rate = strconv.FormatFloat(rate, 'g', -1, 64)
	}
	// Valid settings always survive JSON. Raw values keep a large seed exact.
	encoded, _ := json.Marshal(s)
	var raw map[string]json.RawMessage
	_ = json.Unmarshal(encoded, &raw)
	flags := map[string]any{}
	for name, value := range raw {
		flags[name] = value
	}
	return flags
}

// ResumedBy returns the saved settings, if the given ones do not contradict them. Files may have moved.
func (s Settings) ResumedBy(given Settings) (Settings, error) {
	s.Data, s.Config = cmp.Or(given.Data, s.Data), cmp.Or(given.Config, s.Config)
	saved, flags := s.flags(), given.flags()
	for _, name := range slices.Sorted(maps.Keys(flags)) {
		started := fmt.Sprintf("with --%s %s", name, saved[name])
		if saved[name] == nil {
			started = "without --" + name
		}
		if fmt.Sprint(saved[name]) != fmt.Sprint(flags[name]) {
			return s, fmt.Errorf("the run was started %s and cannot go on with --%s %s; leave that flag out, or start a new run in another --out",
				started, name, flags[name])
		}
	}
	return s, nil
}
