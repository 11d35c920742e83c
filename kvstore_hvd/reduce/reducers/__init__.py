"""The ways in which gradients become their sum. data_parallel/ chooses among them."""
