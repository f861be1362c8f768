package run

import (
	"fmt"

	"github.com/gomlx/gomlx/ml/train/optimizer"

	"github.com/estune/estune/adapters/gomlx"
	"github.com/estune/estune/adapters/gomlx/data"
	"github.com/estune/estune/adapters/gomlx/models"
)

const (
	linear      = "linear"
	mlp         = "mlp"
	cnn         = "cnn"
	resnet18    = "resnet18"
	transformer = "transformer"

	sgd      = "sgd"
	momentum = "momentum"
	adamw    = "adamw"
)

// Models lists the built-in models.
func Models() []string { return []string{linear, mlp, cnn, resnet18, transformer} }

// Optimizers lists the optimizers.
func Optimizers() []string { return []string{sgd, momentum, adamw} }

// preset holds a model's defaults. A run takes steps or epochs, whichever is longer.
type preset struct {
	width, batch, steps, epochs int
	optimizer                   string
}

var presets = map[string]preset{
	linear:      {batch: 32, steps: 2000, epochs: 3, optimizer: sgd},
	mlp:         {width: 256, batch: 32, steps: 2000, epochs: 3, optimizer: sgd},
	cnn:         {width: 16, batch: 32, steps: 1500, epochs: 3, optimizer: momentum},
	resnet18:    {width: 64, batch: 32, steps: 150, epochs: 1, optimizer: momentum},
	transformer: {width: 64, batch: 16, steps: 1000, epochs: 1, optimizer: adamw},
}

// maxWidths stop at some hundred million parameters.
var maxWidths = map[string]int{mlp: 1 << 16, cnn: 2048, resnet18: 512, transformer: 4096}

// acceleratedResNet is the usual recipe, which would take the go backend more than half a day on CIFAR-100.
var acceleratedResNet = preset{width: 64, batch: 128, epochs: 40, optimizer: momentum}

func defaultData(model string) string {
	if model == transformer {
		return data.SampleText
	}
	return data.SampleImages
}

func defaultModel(set *data.Set) string {
	switch images, ok := set.Train.(*data.Images); {
	case !ok:
		return transformer
	case images.Augmented:
		return cnn
	}
	return mlp
}

func defaultWeightDecay(s *Settings) float64 {
	switch {
	case s.Optimizer == adamw:
		return 0.01
	case s.Optimizer == momentum && s.Model == resnet18:
		return 5e-4
	}
	return 0
}

func newModel(name string, width int, set *data.Set) (models.Fn, error) {
	const depth, heads, pooled = 2, 4, 4
	images, isImages := set.Train.(*data.Images)
	switch {
	case name == transformer && isImages:
		return nil, fmt.Errorf("--model %s reads text, and %s holds pictures", name, set.Name)
	case name != transformer && !isImages:
		return nil, fmt.Errorf("--model %s reads pictures, and %s is a text; use --model %s", name, set.Name, transformer)
	case name == linear && width != 0:
		return nil, fmt.Errorf("--model %s has no --width", name)
	case width > maxWidths[name]:
		return nil, fmt.Errorf("--width is %d; for %s it can be at most %d", width, name, maxWidths[name])
	case name == transformer && width%heads != 0:
		return nil, fmt.Errorf("--width is %d; the transformer's %d heads need a multiple of %[2]d", width, heads)
	case name == cnn && min(images.Height, images.Width) < pooled:
		return nil, fmt.Errorf("--model %s needs pictures of at least %d×%[2]d", name, pooled)
	}
	return map[string]models.Fn{
		linear:      models.Linear(set.Classes),
		mlp:         models.MLP(set.Classes, width),
		cnn:         models.CNN(set.Classes, width),
		resnet18:    models.ResNet18(set.Classes, width),
		transformer: models.Transformer(set.Classes, width, depth, heads),
	}[name], nil
}

// newOptimizer ignores a rate of 0.
func newOptimizer(name string, rate, weightDecay float64) optimizer.Interface {
	switch name {
	case adamw:
		config := optimizer.Adam().Betas(0.9, 0.999).Epsilon(1e-8).WeightDecay(weightDecay)
		if rate > 0 {
			config.LearningRate(rate)
		}
		return config.Done()
	case momentum:
		return gomlx.Momentum{LearningRate: rate, Beta: 0.9, WeightDecay: weightDecay}
	}
	return gomlx.Momentum{LearningRate: rate, WeightDecay: weightDecay}
}
