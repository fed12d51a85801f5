//! `handlers![..]`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::quote;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Error, Path, Result, Token};

pub fn handlers(tokens: TokenStream) -> Result<TokenStream> {
    let paths =
        Punctuated::<Path, Token![,]>::parse_terminated.parse2(tokens).map_err(|error| {
            let fix = "expected names of functions, as in `handlers![bill, refunds::refund]`";
            Error::new(error.span(), fix)
        })?;
    let handlers = paths.iter().map(handler);
    let list = quote!(::std::vec::Vec<::rocketmq_actors::Handler>);
    Ok(quote!(<#list as ::core::convert::From<_>>::from([#(#handlers),*])))
}

/// The import hides the outer type only if `#[consumer]` has put a type beside the function.
/// Otherwise the outer one fails the bound, and the error can say what is missing.
fn handler(path: &Path) -> TokenStream {
    let span = path.segments.last().map_or_else(Span::call_site, |last| last.ident.span());
    let listed = Ident::new("ListedFunction", Span::call_site().located_at(span));
    quote!({
        struct #listed {}
        {
            use #path as #listed;
            <#listed as ::rocketmq_actors::__private::Consumer>::handler()
        }
    })
}
