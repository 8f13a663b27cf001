# The model behind a predicted speed; docs/measurements.md has its method, and benchmarks/speed_model.py fits it.
# Microseconds for a million of each, fitted to QNN's simulation of these two chips.
rates:
  SA8255:
    {byte: 21.8, block_weight: 9.38, score: 7160, weight_per_token: 0.0589, score_per_token: 0, output_per_token: 257}
  SA8797:
    {byte: 14.9, block_weight: 3.81, score: 2260, weight_per_token: 0, score_per_token: 69.9, output_per_token: 53.3}

# A chip's speed is `factor` times what its rates give, and its range is from `low` to `high` times that.
chips:
  - {socs: [SA8255, QCS9100], rates: SA8255, low: 0.85, high: 1.15, basis: &simulated fitted to QNN's cycle simulation}
  - {socs: [SA8797], rates: SA8797, low: 0.85, high: 1.15, basis: *simulated}
  - socs: [SM8550, QCS8550, SC8380XP]
    rates: SA8255
    low: 0.6
    high: 1.41
    basis: fitted to QNN's cycle simulation of SA8255, which has the same HTP
  - socs: [SM8650]
    rates: SA8255
    factor: 0.94
    low: 0.71
    high: 1.41
    basis: &published fitted to QNN's cycle simulation and scaled to the decode speeds that others have published
  - {socs: [SM8750], rates: SA8797, factor: 0.68, low: 0.68, high: 1.46, basis: *published}
  - socs: [SM8850, SC8480XP]
    rates: SA8797
    factor: 0.79
    low: 0.6
    high: 1.5
    basis: scaled from SM8750 by what Qualcomm publishes for Llama 3.2 on that chip and on SM8850
  - htp: [68, 69]
    rates: SA8255
    factor: 0.37
    low: 0.4
    high: 2.0
    basis: scaled to one published run on SA8295, so no more than a guide
  - htp: [73, 75, 79, 81]
    rates: SA8255
    factor: 0.6
    low: 0.4
    high: 1.8
    basis: with an assumed factor, since no figure for this chip is known
