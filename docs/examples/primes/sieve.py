import math

import mop


class Sieve(mop.Worker):
    @mop.action
    def count(self, below: int):
        """Count the primes below a number."""
        is_prime = bytearray(b"\0\0" + b"\1" * (below - 2))
        for number in range(2, math.isqrt(below) + 1):
            if is_prime[number]:
                is_prime[number * number :: number] = bytes(len(range(number * number, below, number)))
        return sum(is_prime)
