package bench

import "slices"

// task is a network, its data and a budget.
type task struct {
	Name      string   `json:"name"`
	Layers    []layer  `json:"layers"`
	Loss      lossKind `json:"loss"`
	Optimizer string   `json:"optimizer"`
	Batch     int      `json:"batch"`
	Steps     int      `json:"steps"`
	// Offset is added to the loss that training sees.
	Offset float64 `json:"offset"`
	// HeldOut tasks took no part in shaping the rule. They are run only to report.
	HeldOut bool `json:"held_out"`

	problem func(*sources) (*problem, error)
	// pretraining is the problem that a fine-tuning task's weights come from.
	pretraining func(*sources) (*problem, error)
}

// cutTo is the task with a share of its steps.
func (t task) cutTo(share float64) *task {
	t.Steps = max(1, int(share*float64(t.Steps)))
	return &t
}

var (
	mlp     = []layer{flatten, dense(64), relu, dense(10)}
	charMLP = []layer{embedding(alphabet, 12), flatten, dense(64), tanh, dense(alphabet)}
)

// tasks has two for each of the other optimizers, one of them held out.
var tasks = append(slices.Clip(usualTasks),
	under(rmsProp, "autoencoder"), under(rmsProp, "fine-tune-chars"),
	under(lion, "transformer"), under(lion, "cnn"),
	under(muon, "mlp-layer-norm"), under(muon, "transformer-deep"),
)

func under(optimizer, name string) task {
	t := usualTasks[slices.IndexFunc(usualTasks, func(t task) bool { return t.Name == name })]
	t.Name, t.Optimizer = name+"-"+optimizer, optimizer
	return t
}

var usualTasks = []task{
	{
		Name: "least-squares", Loss: squared, Optimizer: sgd, Batch: 16, Steps: 1500, problem: leastSquares,
		Layers: []layer{dense(1)},
	},
	{
		Name: "logistic", Loss: softmax, Optimizer: momentum, Batch: 64, Steps: 1000, problem: clothes,
		Layers: []layer{flatten, dense(10)},
	},
	{Name: "mlp-long", Loss: softmax, Optimizer: sgd, Batch: 16, Steps: 4000, problem: clothes, Layers: mlp},
	{
		Name: "mlp-layer-norm", Loss: softmax, Optimizer: adamW, Batch: 256, Steps: 300, problem: clothes,
		Layers: []layer{flatten, dense(64), layerNorm, relu, dense(64), layerNorm, relu, dense(10)},
	},
	{
		Name: "cnn-batch-norm", Loss: softmax, Optimizer: momentum, Batch: 32, Steps: 600, problem: clothes,
		Layers: []layer{conv(8), batchNorm, relu, conv(16), batchNorm, relu, flatten, dense(10)},
	},
	{
		Name: "autoencoder", Loss: binary, Optimizer: adamW, Batch: 32, Steps: 1000, problem: clothesReconstruction,
		Layers: []layer{flatten, dense(48), relu, dense(12), dense(48), relu, dense(imageSide * imageSide)},
	},
	{
		Name: "transformer", Loss: softmax, Optimizer: adamW, Batch: 8, Steps: 800, problem: textSequences,
		Layers: transformer(alphabet, 32, 1),
	},
	{
		Name: "sparse-embeddings", Loss: squared, Optimizer: adamW, Batch: 128, Steps: 1000, problem: ratings,
		Layers: []layer{embedding(ratingIDs, 8), pairProduct},
	},
	{
		Name: "negative-loss", Loss: gaussian, Optimizer: momentum, Batch: 64, Steps: 1500, problem: teacher(1, 0.05, gaussian),
		Layers: []layer{dense(48), tanh, dense(2)},
	},
	{
		Name: "fine-tune-mlp", Loss: softmax, Optimizer: momentum, Batch: 32, Steps: 300, problem: clothes,
		pretraining: mirroredClothes, Layers: mlp,
	},
	{
		Name: "char-mlp-offset", Loss: softmax, Optimizer: sgd, Batch: 64, Steps: 1500, problem: textWindows(0),
		Offset: 100, Layers: charMLP,
	},
	{
		Name: "large-floor", Loss: squared, Optimizer: adamW, Batch: 16, Steps: 3000, problem: teacher(2, 1, squared),
		Layers: []layer{dense(32), relu, dense(1)},
	},

	{
		HeldOut: true, Name: "cnn", Loss: softmax, Optimizer: adamW, Batch: 32, Steps: 600, problem: clothes,
		Layers: []layer{conv(8), relu, conv(16), relu, flatten, dense(32), relu, dense(10)},
	},
	{
		HeldOut: true, Name: "mlp-batch-norm", Loss: softmax, Optimizer: sgd, Batch: 256, Steps: 300, problem: clothes,
		Layers: []layer{flatten, dense(48), batchNorm, relu, dense(48), batchNorm, relu, dense(48), batchNorm, relu, dense(10)},
	},
	{
		HeldOut: true, Name: "transformer-deep", Loss: softmax, Optimizer: momentum, Batch: 8, Steps: 600, problem: textSequences,
		Layers: transformer(alphabet, 24, 2),
	},
	{
		HeldOut: true, Name: "regression-offset", Loss: squared, Optimizer: momentum, Batch: 8, Steps: 4000,
		problem: teacher(3, 0.2, squared), Offset: -20, Layers: []layer{dense(32), relu, dense(32), relu, dense(1)},
	},
	{
		HeldOut: true, Name: "logistic-adamw", Loss: softmax, Optimizer: adamW, Batch: 32, Steps: 2000, problem: clothes,
		Layers: []layer{flatten, dense(10)},
	},
	{
		HeldOut: true, Name: "fine-tune-chars", Loss: softmax, Optimizer: adamW, Batch: 64, Steps: 400, problem: textWindows(1),
		pretraining: textWindows(0), Layers: charMLP,
	},
}
