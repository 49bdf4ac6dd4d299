"""Retries ride out a short fault. The breaker stops them from hammering a service that is down."""

import mop


class Billing(mop.Worker):
    def do_work(self):
        try:
            # The breaker is outside, so it counts a failure only when every attempt has failed.
            with self.breaker("gateway", failures=2, reset_after=self.settings["reset_after"]):
                receipt = self.charge(25)
        except mop.CircuitOpen as refusal:
            self.log.info("not calling: %s", refusal)
        except mop.RemoteError:
            self.log.warning("gave up on this charge")
        else:
            self.log.info("charged, with receipt %d", receipt)

    @mop.retry(on=mop.RemoteError, attempts=3, backoff="20ms")
    def charge(self, amount):
        return self.call("gateway", "charge", {"amount": amount})


class Gateway(mop.Worker):
    """In place of someone else's service."""

    failures_left = 0

    @mop.action
    def fail(self, calls: int):
        """Fail this many of the next calls."""
        self.failures_left = calls

    @mop.action
    def charge(self, amount: int):
        """Take a payment, and return the number of its receipt."""
        if self.failures_left:
            self.failures_left -= 1
            raise ConnectionError("the gateway is overloaded")
        return self.shared.increment("receipts")
