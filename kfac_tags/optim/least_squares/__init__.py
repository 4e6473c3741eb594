"""The damped least-squares problem of a batch, which SPRING solves in one of three ways."""
