"""Many cases: finding a failure, shrinking it and explaining it."""
