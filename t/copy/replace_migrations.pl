# Test that if_exists => 'replace' follows an application's migrations, which are read from
# ../shared/migrations.

use strict;
use warnings;

use File::Basename qw(basename);
use TandemTest;
use TandemTest::Jobs qw(new_target copy_to);
use Test::More;

my $folder = '../shared/migrations';

plan skip_all => "$folder is absent" unless -e "$folder/base.sql";
plan skip_all => 'an extension is absent' if grep { !has_extension($_) } qw(pgcrypto hstore);

my $cluster = new_cluster('main');
my $host = new_database($cluster, 'host');
my $source = new_database($cluster, 'source');

$host->query(<<'SQL');
CREATE EXTENSION pg_tandem;
CREATE ROLE app_owner; CREATE ROLE app_user; CREATE ROLE app_reader; CREATE ROLE "Support Desk";
SQL
$host->add_node(source => $source);
$source->run_files("$folder/base.sql");

# This check is printed differently after any dump and restore.
$source->query(<<'SQL');
ALTER TABLE users DROP CONSTRAINT users_role_check,
  ADD CONSTRAINT users_role_check CHECK (role > '')
SQL

my $target = new_target($host, $cluster, 'target');
copy_to($host, $target, q{source => 'source'});

# What a migration drops or renames would stay, as the target's own.
my %leftovers = (
	20 => 'DROP TABLE api_keys',
	21 => 'DROP TABLE public.plans CASCADE',
	32 => 'DROP FUNCTION format_money(numeric, text)');

# To save time, the target is replaced after every fourth migration.
foreach my $file (glob "$folder/[0-9]*.sql")
{
	my $number = substr basename($file), 0, 2;

	$source->run_files($file);
	$target->query($leftovers{$number}) if exists $leftovers{$number};
	next if $number % 4 != 0;

	$source->query('REFRESH MATERIALIZED VIEW reporting.amounts_due');
	copy_to($host, $target, q{source => 'source', if_exists => 'replace'});
	same_data($source, $target, definitions => 1, name => "the migrations up to $number");
}

done_testing();
