# Test that the library's psql reports why it exited, even if it exited before it had read all of
# its input, and that TandemTest::Connection gives the same results as psql.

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

for my $sql (
	q{SELECT 1, NULL, '', 'a|b'},
	q{SELECT NULL; SELECT; SELECT 1 WHERE false; VALUES (1), (2); SELECT ''},
	q{SELECT 'it''s; here' AS ";"; SELECT chr(233) || chr(10);},
	q{SELECT pg_current_xact_id() IS NULL; SELECT pg_current_xact_id_if_assigned()},
	q{SELECT repeat('x', 200000)})
{
	ok(TandemTest::Connection->can_run($database->{keywords}, $sql), "psql is not needed: $sql");
	ok($database->query($sql) eq $database->attempt($sql)->{out}, '... and would print the same');
}

$error = eval { $database->query('SELECT 1 / 0; CREATE TABLE late ()'); 1 } ? '' : $@;
like($error, qr/22012: division by zero/, 'without psql, an error is reported too');
is($database->query(q{SELECT to_regclass('late')}), '', '... and ends the SQL');

done_testing();
