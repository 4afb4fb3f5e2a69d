"""Estimate each phase's memory before any weights load, and choose the budgets with which all phases fit."""
