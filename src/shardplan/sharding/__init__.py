"""Layouts, sharding rules, and the strategies and collectives that follow from them."""
