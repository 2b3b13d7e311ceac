"""Calibrate a decaying noise schedule and account for it, with no model and no Trainer."""

from lightning_dp.accounting import Budget, Decay, Ledger

ledger = Ledger()
plan = ledger.plan_training(
    units=25_600,
    unit="row",
    batch_size=256,
    steps_per_epoch=100,
    steps=3000,
    noise_multiplier=None,
    decay=Decay(gamma=0.97),
    budget=Budget(epsilon=3.0),
    accountant="pld",
)
print(plan.describe())
while ledger.steps < plan.last_step:
    sigma = ledger.book_step()  # A real step would now add noise with this multiplier.

report = ledger.report()
print(report)
