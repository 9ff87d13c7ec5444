"""Numbers and tensors, below every operator: conversions, differences, margins and boxes."""
