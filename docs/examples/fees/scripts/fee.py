from decimal import ROUND_HALF_UP, Decimal

RATE = Decimal("0.0026")


def calculate(context):
    return (context["amount"] * RATE).quantize(Decimal("1e-8"), ROUND_HALF_UP)
