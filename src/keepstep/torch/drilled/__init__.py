"""What a drilled script shows of its torch objects, inside and outside its state."""
