"""The model `markov`: a log-linear model over transition counts at every level of the hierarchies."""
