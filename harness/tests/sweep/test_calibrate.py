"""`attnbench calibrate` runs, and counts what its record holds."""


def test_the_error_rates_count_the_trials_verdicts(user):
    ran = user.type(
        "calibrate", "--trials", "2", "--runs", "3", "--planted", "50%", "--out", "record"
    )
    assert ran.status == 0
    rates, machine = ran.meta["tables"]
    slower = [
        extra for (extra, _, _), verdict in ran.column("verdict").items() if verdict == "slower"
    ]
    alarms = slower.count("0")
    assert rates["rows"][0] == ["attnbench", f"{alarms} of 2", f"{len(slower) - alarms} of 2"]
    assert len(rates["rows"]) == 3
    assert machine["rows"][-1][0] == "suggested --margin"
