package chain

import (
	"cmp"
	"errors"
)

// batchSizes is which sizes the loop has been asked for, and which it could fit.
type batchSizes struct {
	// Rule names the scheduler that has asked for a size, once one has.
	Rule  string `json:"rule,omitzero"`
	First int    `json:"first,omitzero"`
	// Fitted is the latest size that was asked for and managed.
	Fitted int `json:"fitted,omitzero"`
	// Refused is the smallest size that did not fit. IsUntold says that the plugins have yet to hear of it.
	Refused  int  `json:"refused,omitzero"`
	IsUntold bool `json:"is_untold,omitzero"`
}

// BatchSize is the size of the coming batch: AskedBatch, or else that of the latest update, or 0 before the first.
func (c *Chain) BatchSize() int { return c.progress.BatchSize }

// AskedBatch is the size that a scheduler asks of the coming batch, or 0 if none has asked for any.
func (c *Chain) AskedBatch() int {
	if c.progress.Batch.Rule == "" {
		return 0
	}
	return c.progress.BatchSize
}

// RefuseBatch says that the loop cannot fit a batch of AskedBatch. That goes back to the last size that fitted, and no
// size as large as the refused one is asked for again. It returns an error if the batch has not grown.
func (c *Chain) RefuseBatch() error {
	if !c.refuse(c.AskedBatch()) {
		return errors.New("the batch has not grown, so there is no smaller size to go back to")
	}
	return nil
}

func (c *Chain) refuse(size int) bool {
	p, b := &c.progress, &c.progress.Batch
	if size <= max(1, b.First) || size > c.AskedBatch() {
		return false
	}
	if b.Fitted == 0 || b.Fitted >= size {
		b.Fitted = max(b.First, size/2)
	}
	p.BatchSize, b.Refused, b.IsUntold = b.Fitted, size, true
	return true
}

// settleBatch starts a step's decision from the size in force.
func (c *Chain) settleBatch() {
	o, d, b := &c.in.Observation, &c.in.Decision, &c.progress.Batch
	if c.refuse(o.RefusedBatch); b.IsUntold {
		o.RefusedBatch = b.Refused
	}
	if d.BatchSize = o.BatchSize; !o.FixedBatch {
		d.BatchSize, d.BatchRule = cmp.Or(c.AskedBatch(), o.BatchSize), b.Rule
	}
}

func (c *Chain) askForBatch(plugin string, out *Output) {
	d, refused := &c.in.Decision, c.progress.Batch.Refused
	switch {
	case out.BatchSize == 0 || c.in.Observation.FixedBatch:
	case refused > 0 && out.BatchSize >= refused:
		d.BatchReason = "the loop could not fit a larger batch"
	default:
		d.BatchSize, d.BatchRule, d.BatchReason = out.BatchSize, plugin, out.Reason
	}
}

// countBatch takes in an update that is being made.
func (c *Chain) countBatch() {
	p, b, size := &c.progress, &c.progress.Batch, c.in.Observation.BatchSize
	if p.Steps == 0 {
		b.First, b.Fitted = size, size
	}
	if asked := c.AskedBatch(); asked > 0 && size >= asked {
		b.Fitted = asked
	}
	p.BatchSize, b.Rule, b.IsUntold = c.in.Decision.BatchSize, c.in.Decision.BatchRule, false
}
