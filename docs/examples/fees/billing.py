from decimal import Decimal

import mop


def bill():
    """Edit RATE in scripts/fee.py while this runs."""
    fee = mop.current().scripts.run("fee", {"amount": Decimal("1000.00")})
    print(f"the fee on 1000.00 is {fee}")
