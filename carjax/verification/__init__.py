"""Are two things of one class? Arrays in, arrays out, and no knowledge of cars."""
