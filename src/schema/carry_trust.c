#include "postgres.h"

#include "schema/carry.h"

void
carry_require_trust(Carrier *carrier)
{
}
