package loop

import (
	"fmt"
	"slices"

	"github.com/estune/estune/pkg/chain"
)

func (t *Tuner[T]) fitsCopy(r *Report[T]) bool {
	good := t.kept.Good
	return good == nil || slices.EqualFunc(good[1:], r.State, func(a, b []T) bool { return len(a) == len(b) })
}

func (t *Tuner[T]) keptLoss(r *Report[T]) (chain.Value, error) {
	if !t.chain.Measure().Has(chain.MeasureKeptLoss) || r.LossAt == nil || t.kept.Good == nil {
		return chain.Value{}, nil
	}
	loss, err := r.LossAt(t.kept.Good[0])
	if err != nil {
		return chain.Value{}, fmt.Errorf("taking the loss at the kept weights: %w", err)
	}
	return chain.Known(loss), nil
}

func (t *Tuner[T]) keepOrGoBack(r *Report[T], d *chain.Decision) {
	if !d.Keep && !d.GoBack {
		return
	}
	k := &t.kept
	if d.Keep {
		k.Good = sized(k.Good, 1+len(r.State))
	}
	live := append([][]T{r.Weights}, r.State...)
	for i := range k.Good {
		if d.Keep {
			k.Good[i] = append(k.Good[i][:0], live[i]...)
		} else {
			copy(live[i], k.Good[i])
			k.CanProbe = false
		}
	}
}
