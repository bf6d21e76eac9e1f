import re

import pytest

from jaxreplay.examples import bit_flip


@pytest.mark.usefixtures("standard_promotion")
def test_hindsight_solves_what_plain_dqn_cannot(capsys, monkeypatch):
    def success_rate(*arguments):
        bit_flip.main(["--bits", "18", *arguments])
        return float(re.search(r"success rate (\S+)", capsys.readouterr().out.splitlines()[-1])[1])

    monkeypatch.setattr(bit_flip, "REPORTS_PER_BIT", 1)
    assert success_rate() >= 0.95
    assert success_rate("--no-hindsight") <= 0.05
