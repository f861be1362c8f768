package report

import (
	"slices"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
)

// Bounds on what is kept of a run's texts, however many distinct ones its log has.
const (
	maxRules        = 8
	maxNoticeKinds  = 16
	noticesOfAKind  = 8
	maxNoticeLength = 400
	maxNameLength   = 120
	maxSettings     = 40
)

// limitTally counts what set and what bound the step.
type limitTally struct {
	steps, lastStep int64
	// rules holds the limits that cut the step, and scheduler the latest reason of a step that none cut.
	rules     []ruleCount
	scheduler string
	// capped counts the steps with a known cap, and nearest is their largest share of it.
	capped, aboveCap int64
	nearest          float64
}

type ruleCount struct {
	name, reason    string
	steps, lastStep int64
}

func (t *limitTally) add(step int64, d *chain.Decision, stepCap chain.Value) {
	if step <= t.lastStep {
		return
	}
	t.steps, t.lastStep = t.steps+1, step
	if limit := stepCap.Or(0); limit > 0 {
		t.capped, t.nearest = t.capped+1, max(t.nearest, d.StepSize/limit)
		if d.StepSize > limit {
			t.aboveCap++
		}
	}
	if !d.Limited() {
		t.scheduler = d.StepReason
		return
	}
	i := slices.IndexFunc(t.rules, func(r ruleCount) bool { return r.name == d.StepRule })
	if i < 0 && len(t.rules) < maxRules {
		i, t.rules = len(t.rules), append(t.rules, ruleCount{name: d.StepRule})
	}
	if i >= 0 {
		t.rules[i] = ruleCount{name: d.StepRule, reason: d.StepReason, steps: t.rules[i].steps + 1, lastStep: step}
	}
}

// notice is a row of the table of events.
type notice struct {
	Step           int64
	Event, Message string
}

// noticeList keeps the first few and the last notice of each kind.
type noticeList struct {
	total int64
	kinds []noticeKind
}

type noticeKind struct {
	event string
	kept  []notice
}

func (l *noticeList) add(event string, n *runlog.Notice) {
	l.total++
	event = shorten(event, maxNameLength)
	i := slices.IndexFunc(l.kinds, func(k noticeKind) bool { return k.event == event })
	if i < 0 {
		if len(l.kinds) == maxNoticeKinds {
			return
		}
		i, l.kinds = len(l.kinds), append(l.kinds, noticeKind{event: event})
	}
	kind := &l.kinds[i]
	kind.kept = append(kind.kept[:min(len(kind.kept), noticesOfAKind-1)], notice{n.Step, event, shorten(n.Message, maxNoticeLength)})
}

func (l *noticeList) of(event string) []notice {
	for _, kind := range l.kinds {
		if kind.event == event {
			return kind.kept
		}
	}
	return nil
}
