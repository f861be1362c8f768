package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/es"
	"github.com/estune/estune/pkg/signals"
)

// finding is a plain statement about a run, and the figures behind it.
type finding struct {
	Lead, Detail string
	Trouble      bool
}

func (r *run) findings() []finding {
	found := []finding{r.outcome(), r.bestFit().regimeFinding()}
	if advice, ok := r.advice(); ok {
		found = append(found, advice)
	}
	if r.limits.steps > 0 {
		found = append(found, r.limits.finding())
	}
	found = append(found, r.batchFinding())
	return append(found, r.trouble()...)
}

var regimeMeanings = map[string]string{
	signals.RegimeSuboptimality: "most of it comes from the loss still to be gained, so it falls as the loss does",
	signals.RegimeGeometry:      "most of it is in proportion to the gradient itself, so it lowers the largest safe step",
	signals.RegimeBaseline:      "most of it will stay through the rest of the loss's fall, so only a smaller step or a larger batch lowers its effect",
}

func (h *fitHistory) regimeFinding() finding {
	switch h.regime {
	case "":
		return finding{Lead: "The noise regime is unknown.", Detail: "The log has no fit of the gradient noise."}
	case signals.RegimeUndetermined:
		f := finding{Lead: "The noise regime ended undetermined.", Detail: "The measurements do not show one term of the model holding most of the noise."}
		if h.lastDetermined != "" {
			f.Detail += fmt.Sprintf(" Up to step %s it was %s-dominated.", whole(h.determinedUntil), shorten(h.lastDetermined, maxNameLength))
		}
		f.Detail += h.sharesInWords()
		return f
	}
	f := finding{
		Lead:   fmt.Sprintf("The gradient noise ended %s-dominated.", shorten(h.regime, maxNameLength)),
		Detail: "That has held since step " + whole(h.regimeSince),
	}
	if meaning, ok := regimeMeanings[h.regime]; ok {
		f.Detail += ": " + meaning
	}
	f.Detail += "." + h.sharesInWords()
	return f
}

func (h *fitHistory) sharesInWords() string {
	if h.shares == (es.Shares{}) {
		return ""
	}
	return " Its shares, with 90% intervals: " + h.shares.String() + "."
}

func (t *limitTally) finding() finding {
	f := finding{Lead: "No limit cut the step."}
	var details []string
	rules := slices.SortedStableFunc(slices.Values(t.rules), func(a, b ruleCount) int { return cmp.Compare(b.steps, a.steps) })
	for i, rule := range rules {
		name, share := shorten(rule.name, maxNameLength), percent(float64(rule.steps)/float64(t.steps))
		why := ""
		if rule.reason != "" {
			why = " (" + shorten(rule.reason, maxNoticeLength) + ")"
		}
		if i == 0 {
			f.Lead = fmt.Sprintf("The limit “%s” cut the step on %s of the updates.", name, share)
			details = append(details, fmt.Sprintf("It last did so at step %s%s.", whole(rule.lastStep), why))
		} else {
			details = append(details, fmt.Sprintf("“%s” cut it on %s%s.", name, share, why))
		}
	}
	if t.scheduler != "" {
		start := "It followed "
		if len(rules) > 0 {
			start = "Otherwise it followed "
		}
		details = append(details, start+"the rule “"+shorten(t.scheduler, maxNoticeLength)+"”.")
	}
	switch {
	case t.capped == 0:
		details = append(details, "The cap 2/(L·B) was never known.")
	case t.aboveCap > 0:
		f.Trouble = true
		details = append(details, fmt.Sprintf("The step was above the cap 2/(L·B) on %s, by up to %s times.", counted(t.aboveCap, "update"), rounded(t.nearest)))
	case t.nearest < 1:
		details = append(details, fmt.Sprintf("At its nearest it was %s of the cap 2/(L·B).", percent(t.nearest)))
	}
	f.Detail = strings.Join(details, " ")
	return f
}

// noiseScale is that near the end of the run.
func (r *run) noiseScale() (scale float64, isKnown bool) {
	noise := firstWithData(&r.study.noiseScale, &r.online.noiseScale)
	if noise.isEmpty() || r.lastBatch < 1 {
		return 0, false
	}
	return max(0, noise.lateMedian()), true
}

// batchFinding rests on the number of updates to a given loss being in proportion to 1 + noise scale/batch size.
func (r *run) batchFinding() finding {
	scale, isKnown := r.noiseScale()
	if !isKnown {
		return finding{Lead: "Whether a larger batch would help is unknown.", Detail: "The log has no noise scale."}
	}
	batch := float64(r.lastBatch)
	updates := (batch + scale/2) / (batch + scale)
	f := finding{Lead: "A larger batch would trade samples for updates."}
	if scale >= 2*batch {
		f.Lead = "A larger batch would help."
	} else if scale <= batch/2 {
		f.Lead = "A larger batch would not help."
	}
	f.Detail = fmt.Sprintf("Near the end the noise scale was %s samples and the batch %s", rounded(scale), whole(int64(r.lastBatch)))
	if r.firstBatch > 0 && r.lastBatch >= 2*r.firstBatch {
		f.Detail += ", up from " + whole(int64(r.firstBatch))
	}
	f.Detail += fmt.Sprintf(", so twice the batch should need %s fewer updates and %s more samples.", percent(1-updates), percent(2*updates-1))
	return f
}

func (r *run) trouble() (found []finding) {
	add := func(lead, detail string) { found = append(found, finding{Lead: lead, Detail: detail, Trouble: true}) }
	if r.skipped > 0 {
		detail := ""
		if skips := r.notices.of(chain.EventSkip); len(skips) > 0 {
			detail = fmt.Sprintf("First at step %s, where %s.", whole(skips[0].Step), skips[0].Message)
		}
		add("The run skipped "+counted(r.skipped, "step")+".", detail)
	}
	if recoveries := r.notices.of(chain.EventRecovery); len(recoveries) > 0 {
		add("The run went back to earlier weights "+counted(r.recoveries, "time")+".",
			fmt.Sprintf("First at step %s, where %s.", whole(recoveries[0].Step), recoveries[0].Message))
	}
	for _, n := range r.notices.of(chain.EventPluginFailed) {
		add("A plugin failed.", "The log says: "+n.Message+".")
	}
	if stops := r.notices.of(chain.EventStop); len(stops) > 0 {
		add("The run was asked to stop at step "+whole(stops[0].Step)+".", "The reason: "+stops[0].Message+".")
	} else if r.end != nil && r.end.Reason != "" {
		add("The run ended early.", "The reason: "+shorten(r.end.Reason, maxNoticeLength)+".")
	}
	if r.resumed {
		add("The log repeats some steps.", "That happens when a run is resumed from a checkpoint. The later ones are plotted.")
	}
	if r.damaged > 0 {
		add("This report leaves out "+counted(int64(r.damaged), "damaged line")+".", "The first: "+shorten(r.damage.Error(), maxNoticeLength)+".")
	}
	if r.cutOff {
		add("The log's last line is cut off.", "The run is still going, or was killed.")
	}
	return found
}
