# shellcheck shell=bash

heading "The plan"
show "SELECT * FROM tandem.explain_plan(source => 'shop')" --no-align --tuples-only
