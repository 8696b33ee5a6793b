"""The released name of `shardplan.sharding`, kept for users' own rules."""
