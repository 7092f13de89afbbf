"""Pipeline parallelism: which layers each rank keeps, and the schedules that run them."""
