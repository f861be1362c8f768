package runlog

// BatchInForce follows the size that a run's batches are meant to have. One that is short, as at the end of an epoch,
// does not change that.
type BatchInForce struct {
	// Size is in force, and Last is that of the latest batch.
	Size, Last int
}

// Add takes a batch's size, and reports whether that is in force.
func (b *BatchInForce) Add(size int) bool {
	if size > b.Size || size == b.Last {
		b.Size = size
	}
	b.Last = size
	return size == b.Size
}
