"""Where the plugin meets Gluon and Module, and the helpers that a training loop uses."""
