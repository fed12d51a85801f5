//! `handlers![..]`.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{Error, Expr, ExprField, ExprPath, Member, Result, Token};

use crate::expand::companion_of;

const FIX: &str = "expected names of functions, or of methods with their service, as in \
                   `handlers![bill, refunds::refund, ledger.book]`";

pub fn handlers(tokens: TokenStream) -> Result<TokenStream> {
    let entries = (Punctuated::<Expr, Token![,]>::parse_terminated.parse2(tokens))
        .map_err(|error| Error::new(error.span(), FIX))?;
    let handlers = entries.iter().map(handler).collect::<Result<Vec<_>>>()?;
    let list = quote!(::std::vec::Vec<::rocketmq_actors::Handler>);
    Ok(quote!(<#list as ::core::convert::From<_>>::from([#(#handlers),*])))
}

fn handler(entry: &Expr) -> Result<TokenStream> {
    match entry {
        Expr::Group(group) => handler(&group.expr),
        Expr::Path(ExprPath { attrs, qself, path }) => {
            let path = ExprPath { attrs: Vec::new(), qself: qself.clone(), path: path.clone() };
            Ok(quote_spanned! {Span::call_site().located_at(path.span())=>
                #(#attrs)*
                ::rocketmq_actors::__private::function(::rocketmq_actors::__private::Listed::output(&#path))
            })
        }
        Expr::Field(ExprField { attrs, base, member: Member::Named(name), .. }) => {
            let method = method(base, name);
            Ok(quote!(#(#attrs)* #method))
        }
        _ => Err(Error::new_spanned(entry, FIX)),
    }
}

/// The trait's method is found only if `#[consumer]` has put none beside the user's. Its result
/// then fails a bound, and the error can say what is missing.
fn method(base: &Expr, name: &Ident) -> TokenStream {
    let (companion, service) = (companion_of(name), Ident::new("service", Span::mixed_site()));
    let shared = quote_spanned! {Span::call_site().located_at(base.span())=>
        ::rocketmq_actors::__private::share(&#base)
    };
    quote_spanned! {companion.span()=>
        {
            let #service = #shared;
            {
                trait __Unmarked {
                    fn #companion<T>(&self, _: T) -> bool {
                        false
                    }
                }
                impl<T> __Unmarked for T {}
                ::rocketmq_actors::__private::method((*#service).#companion(::core::clone::Clone::clone(&#service)))
            }
        }
    }
}
