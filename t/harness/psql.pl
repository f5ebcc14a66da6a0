# Test that the library's psql reports why it exited, even if it exited before it had read all of
# its input.

use strict;
use warnings;

use Test::More;

use TandemTest;

my $database = new_database(new_cluster('main'), 'postgres');

# More than a pipe holds, so that psql always ends first.
my $rest = "SELECT 1;\n" x 200_000;

is($database->attempt("SELECT 1 / 0;\n$rest")->{sqlstate}, '22012', 'a statement fails');

my $error = eval { $database->session->query("SELECT 1 / 0;\n$rest"); 1 } ? '' : $@;

like(
	substr($error, 0, 80),
	qr/\Apsql:.*division by zero/,
	'... also in a session that was to stay open');

my $refused = $database->with(dbname => 'absent')->attempt($rest);

ok(!$refused->{ok}, 'a connection is refused');
like($refused->{err}, qr/database "absent" does not exist/, '... with the reason');

done_testing();
