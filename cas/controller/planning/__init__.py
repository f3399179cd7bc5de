"""Before the first trial: the base, the recipe, the start and how the budget is divided."""
