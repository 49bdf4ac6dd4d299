"""The wire between MOP's processes: typed messages, their encoding and the channels that carry them."""
