package pipe

import (
	"errors"

	"github.com/estune/estune/pkg/chain"
	"github.com/estune/estune/pkg/runlog"
)

// evaluation holds the fields of the eval command.
type evaluation struct {
	TrainLoss    chain.Value `json:"train_loss"`
	TestLoss     chain.Value `json:"test_loss"`
	TestAccuracy chain.Value `json:"test_accuracy"`
}

func (s *Server) logEval(e evaluation) error {
	if e == (evaluation{}) {
		return errors.New("eval needs train_loss, test_loss or test_accuracy")
	}
	if !chain.IsFinite(e.TrainLoss.Or(0)) || !chain.IsFinite(e.TestLoss.Or(0)) {
		return errors.New("an evaluation's loss must be finite")
	}
	if accuracy := e.TestAccuracy.Or(0); !(accuracy >= 0 && accuracy <= 1) {
		return errors.New("test_accuracy must be between 0 and 1")
	}
	if s.options.Log == nil {
		return nil
	}
	return runlog.Eval{
		Step: s.chain.Steps(), Samples: s.chain.Samples(),
		TrainLoss: e.TrainLoss, TestLoss: e.TestLoss, TestAccuracy: e.TestAccuracy,
	}.Log(s.options.Log)
}
