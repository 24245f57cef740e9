"""Problems whose sums can be as long as in training, each with correct kernels written in several ways."""
