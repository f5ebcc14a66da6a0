# Test a task of more than 256 MB, which is sent as several COPY statements in one transaction.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target copy_to wait_for_no_processes);
use Test::More;

my $cluster = new_cluster('main', autovacuum => 'off');
my $source = new_database($cluster, 'source');

use_fast_compression($cluster);

# Compressed, this is too small to be cut into segments.
$source->query(<<'SQL');
CREATE EXTENSION pg_tandem;
CREATE TABLE wide (id int, note text);
INSERT INTO wide SELECT n, repeat(chr(65 + n % 26), 1024 * 1024) FROM generate_series(1, 300) n;
SQL

new_target($source, $cluster, 'refusing', 'CREATE TABLE wide (id int CHECK (id > 1), note text)');
$source->fails(
	q{SELECT tandem.copy('refusing')}, '23514',
	qr/wide_id_check/, 'the target refuses the first row');
wait_for_no_processes($source);
my $read = q{FROM pg_stat_user_tables WHERE relname = 'wide'};
$source->wait_for("SELECT seq_tup_read > 0 $read");
cmp_ok($source->query("SELECT seq_tup_read $read"),
	'<', 300, '... which shows before the last is read');

my $digest = 'SELECT count(*), sum(id::numeric * hashtext(note)) FROM wide';
my $expected = $source->query($digest);
for my $case ([ frozen_binary => undef ], [ as_text => 'CREATE TABLE wide (id bigint, note text)' ])
{
	my $target = new_target($source, $cluster, @$case);

	copy_to($source, $target);
	is($target->query($digest), $expected, "every row arrives once: $case->[0]");
}

done_testing();
