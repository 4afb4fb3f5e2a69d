"""Before any weight loads: how much memory each phase of a step takes, and the budgets with which all of them fit."""
