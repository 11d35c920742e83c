"""What happens in a step: buckets, sparse rows, compression, and the optimizer's update."""
