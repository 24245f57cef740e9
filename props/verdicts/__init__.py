"""4. From an outcome to a judgement."""
