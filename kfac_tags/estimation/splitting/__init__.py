"""How a loss combines its examples, and so how its batch can be split."""
