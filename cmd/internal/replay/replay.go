// Package replay runs the observations of a recorded log through a chain, and says where its decisions differ.
//
// The observations stay those of the recorded run. After the first step that differs, a replay shows what the chain
// would have made of that run, and not how its own run would have gone.
package replay

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/rs/zerolog"

	"github.com/estune/estune/adapters/config"
	"github.com/estune/estune/adapters/recipe"
	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
)

// Options changes the chain that the log describes. The zero value replays that chain.
type Options struct {
	// Config is the path of a configuration file, whose keys replace those of the recorded chain.
	Config string
	// Mode replaces the mode of both.
	Mode recipe.Mode
	// Log receives the replay's own log.
	Log io.Writer
	// PluginOutput receives what external plugins print. The default is standard error.
	PluginOutput io.Writer
}

type session struct {
	Options
	logger *zerolog.Logger
	chain  *chain.Chain
	// nextStep is the number of updates that the log has recorded so far.
	nextStep int64
	hasGap   bool
	tally    tally
}

// Run replays a log, in memory that does not grow with its length.
func Run(log io.Reader, o Options) (summary *Summary, err error) {
	s := &session{Options: o}
	if o.Log != nil {
		s.logger = new(zerolog.New(o.Log))
	}
	reader := runlog.NewReader(log)
	err = s.consume(reader)
	if s.chain != nil {
		err = errors.Join(err, s.chain.Close())
	}
	switch {
	case err != nil:
		return nil, err
	case s.tally.Steps == 0:
		return nil, errors.New("it has no steps; a replay needs the run.jsonl of a run")
	case reader.CutOff():
		s.tally.note("the log's last line is cut off, and was left out")
	}
	if failure := s.chain.Err(); failure != nil {
		s.tally.Failures = strings.Split(failure.Error(), "\n")
	}
	return s.tally.finish(s.chain.Last()), nil
}

func (s *session) consume(reader *runlog.Reader) error {
	for record, err := range reader.All() {
		if err == nil && s.chain == nil {
			err = s.begin(cmp.Or(record.Start, &runlog.Start{}))
		}
		if err != nil {
			return err
		}
		if record.Step == nil {
			err = s.copyEvent(&record)
		} else {
			err = s.step(record.Step)
		}
		if err != nil {
			return fmt.Errorf("line %d: %w", record.Line, err)
		}
		if s.tally.StoppedAt > 0 {
			break
		}
	}
	return nil
}

func (s *session) begin(start *runlog.Start) error {
	file, others, err := config.FromRecord(start.Chain, s.Config)
	if err != nil {
		return err
	}
	file.Mode = cmp.Or(s.Mode, file.Mode)
	file.Logger, file.PluginOutput, file.WaitForSinks = s.logger, s.PluginOutput, true
	if start.Chain == nil {
		s.tally.note("the log does not describe its chain, so the replay starts from the defaults")
	}
	for _, name := range others {
		if !slices.Contains(file.Externals(), name) {
			s.tally.note("the run had the plugin %q, which is replayed only if a configuration names its command", name)
		}
	}
	if s.chain, err = file.NewChain(); err != nil {
		return err
	}
	// No run is at stake, and the summary names any failure.
	if s.chain.Warnings = nil; s.logger == nil {
		return nil
	}
	own := *start
	if own.Chain, err = file.Record(); err != nil {
		return err
	}
	return own.Log(s.logger)
}

func (s *session) step(recorded *runlog.Step) error {
	switch {
	case !recorded.Observed:
		return errors.New("the step has no observation; replies of `estune pipe` lack it, so replay the run's log")
	case recorded.Step > 0 && recorded.Step < s.nextStep:
		return fmt.Errorf("step %d follows step %d, as when a run is resumed from a checkpoint; replay a copy without the earlier lines of steps %[1]d to %[2]d",
			recorded.Step+1, s.nextStep)
	case recorded.Step < s.nextStep:
		return fmt.Errorf("step %d follows step %d, so the file holds more than one run; replay each by itself", recorded.Step+1, s.nextStep)
	case recorded.Step > s.nextStep && !s.hasGap:
		s.hasGap = true
		s.tally.note("the log lacks steps before step %d, so from there the chain knows less than it did in the run", recorded.Step+1)
	}
	if s.nextStep = recorded.Step; !recorded.Decision.Skip {
		s.nextStep++
	}
	if _, err := s.chain.Step(&recorded.Observation); err != nil {
		return err
	}
	s.tally.add(&recorded.Input, s.chain.Last())
	return nil
}

// madeAgain are the notices without a plugin's name that the replay's own chain writes.
var madeAgain = []string{chain.EventSkip, chain.EventSkipping, chain.EventStop, runlog.EventRegimeChange, runlog.EventBatchChange}

// copyEvent carries over to the new log what the loop wrote, as opposed to its chain.
func (s *session) copyEvent(r *runlog.Record) error {
	switch {
	case s.logger == nil:
	case r.Eval != nil:
		return r.Eval.Log(s.logger)
	case r.Measurement != nil:
		return r.Measurement.Log(s.logger)
	case r.End != nil:
		return r.End.Log(s.logger)
	case r.Notice != nil && r.Notice.Plugin == "" && !slices.Contains(madeAgain, r.Event):
		s.logger.Info().Str("event", r.Event).Int64("step", r.Notice.Step).Msg(r.Notice.Message)
	}
	return nil
}
