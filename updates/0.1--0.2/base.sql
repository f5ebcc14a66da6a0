\echo Use "ALTER EXTENSION pg_tandem UPDATE" to load this file. \quit
