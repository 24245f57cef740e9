"""From an outcome to a judgement."""
