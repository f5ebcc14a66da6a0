# The alert queries of docs/monitoring.md.

package TandemTest::Alerts;

use strict;
use warnings;

use Exporter                qw(import);
use PostgreSQL::Test::Utils qw(slurp_file);

our @EXPORT_OK = qw(alert_queries);

# Returns a hash of the queries by their headings.
sub alert_queries
{
	my ($section) = slurp_file('docs/monitoring.md') =~ /^## Alerts\n(.*?)^## /ms;

	return $section =~ /^### ([^\n]+)\n.*?^```sql\n(.*?)^```/msg;
}

1;
