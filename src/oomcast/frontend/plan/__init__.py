"""Forecasts a job, and searches for fixes and sizes by forecasting it again."""
