"""An open skeleton: what is filled, and filling more. spec/skeletons.md gives the formats.

A module imports only those below it:

    attaching    recognising a skeleton when it is opened
    stores       the store that keeps unfilled bytes from passing as data
    session      one handle's writes, checks and flushes, in the order that survives a kill
    assignment   checking assigned values
    scatter      writing them
    migration    the journal of earlier releases
    archives     what a skeleton needs to know of its zip
    journal      the logs of all writers
    ledger       what the entries for one storage add up to
    owners       which entry each byte belongs to
    sparse_crc   the CRC of bytes that have gaps between them
    gaps         describing what is unfilled as a few indices
    regions      the bytes of one view

Opening an ordinary file imports none of them.
"""
